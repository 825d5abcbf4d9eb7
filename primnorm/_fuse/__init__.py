"""`fuse`: it records a function, groups what it has recorded into passes, and plans those."""
