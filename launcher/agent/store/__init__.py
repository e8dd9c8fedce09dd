"""The job's store on this node: reaching it, serving it, and passing on the ranks' calls."""
