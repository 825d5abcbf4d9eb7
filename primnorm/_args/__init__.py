"""What callers pass, checked: arrays, layouts, scales and `out=`."""
