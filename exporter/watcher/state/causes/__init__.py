"""What may explain a stall or a death: how a rank ended, and what befell its machine."""
