"""From ordinary photos to crops of one person, for enrolment and search."""
