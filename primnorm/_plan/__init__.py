"""What a plan is made of: symbolic sizes, views, tiles and stages, and the thresholds for them."""
