"""Reads the scores that trainers and evaluators log outside their saves: TensorBoard, CSV and JSON Lines."""
