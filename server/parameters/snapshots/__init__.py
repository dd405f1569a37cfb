"""Parameters as they were at one step, for a get or a save, while sparse training goes on."""
