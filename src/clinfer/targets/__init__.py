"""What the compiler may assume of each kind of device. Internal."""
