"""`--bind`: which CPUs and memory each of a node's ranks gets, and when ranks crowd each other."""
