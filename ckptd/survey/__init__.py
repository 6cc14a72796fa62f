"""What is on disk now, joined with what is known of it. The daemon and the one-shot commands share it."""
