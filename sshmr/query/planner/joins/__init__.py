"""Plans a FROM clause (`clause`): the order of its joins, and the place of each."""
