"""`ductile plan`: the estimates for a recipe, and for the other layouts of its ranks."""
