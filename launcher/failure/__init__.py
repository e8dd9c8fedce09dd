"""Why a job failed or hangs: from a rank's symptoms and stacks to the cause and the verdict."""
