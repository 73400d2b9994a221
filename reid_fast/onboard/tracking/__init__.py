"""Following boxes from frame to frame, and naming the people who are enrolled."""
