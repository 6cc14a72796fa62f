"""Facts to a plan with reasons. Pure: no disk and no clock."""
