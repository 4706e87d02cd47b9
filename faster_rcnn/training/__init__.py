"""From flags to a finished run: choosing the recipe and the first weights, and starting the loop."""
