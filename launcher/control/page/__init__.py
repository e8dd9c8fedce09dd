"""`--html`: the `document` that all pages share, and a job's own, `job_page`."""
