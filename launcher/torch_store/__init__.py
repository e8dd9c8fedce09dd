"""The agent as the server of torch's TCPStore, with the keys in the job's store."""
