"""The search behind `choose_specs`: fold the layers, list the ways to cut, price, and choose."""
