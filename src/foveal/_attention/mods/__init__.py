"""Users' score and mask functions. They are traced to graphs, which the backends run or compile."""
