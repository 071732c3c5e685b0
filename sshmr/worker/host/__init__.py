"""Operations on a host around the tasks: preparing it, listing its input, and its disk."""
