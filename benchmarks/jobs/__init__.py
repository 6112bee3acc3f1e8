"""Each module yields the results of some jobs. Later ones use what earlier ones have loaded."""
