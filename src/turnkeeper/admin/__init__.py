"""Work on a state directory from outside its runtime: clean-up, repair and import."""
