"""What runs inside a DataLoader worker. It must be quick to import, and never import torch first."""
