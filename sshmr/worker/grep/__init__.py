"""What a host does for `sshmr grep`."""
