"""What is stored: runs, recipes, bundles and calibrations. Nothing here imports torch."""
