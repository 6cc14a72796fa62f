"""Tables and dashboards for the terminal."""
