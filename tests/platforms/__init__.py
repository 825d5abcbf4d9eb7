"""The checks that `.ci/platform` runs on other Pythons, older libraries and emulated CPUs."""
