"""Training: `loop` starts and resumes a run, `inputs` gathers what it learns from, and `trainer` takes one step."""
