"""What state is: `State`, its slots, packing and saving."""
