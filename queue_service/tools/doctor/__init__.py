"""`doctor`: check a deployment, and suggest a fix for each problem. Start at runner.py."""
