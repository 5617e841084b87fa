"""Users' rules, fused or as a plain loop."""
