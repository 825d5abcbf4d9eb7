"""Published models as short NumPy programs, with primnorm for norms, pools and layouts."""
