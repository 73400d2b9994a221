"""What is stored: runs, recipes, bundles, galleries, records and harvests. Nothing here imports torch."""
