"""Images, through llama.cpp's libmtmd: their tokens in a prompt, and the rows that enter a pass in place of those."""
