"""The one-shot commands. All of them work with no daemon running."""
