"""One module for each trainer. Each defines `LAYOUT`; see `ckptd.layouts.layout.Layout`."""
