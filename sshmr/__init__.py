"""MapReduce on any machines you can ssh into, with nothing to install on them."""
