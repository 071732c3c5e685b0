"""`sshmr.map`: one function over many items, with each result sent home as it is made."""
