"""`opdiff doctor`: what works on a device."""
