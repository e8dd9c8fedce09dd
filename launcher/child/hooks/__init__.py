"""What the runner changes in a rank's libraries, so that an unchanged script fits into the job."""
