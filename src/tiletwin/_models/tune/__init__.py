"""The quickest formats for a whole model, by kind of layer."""
