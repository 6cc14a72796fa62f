"""A seeded simulation of trainers, people, accidents and ckptd. docs/simulation.md describes it."""
