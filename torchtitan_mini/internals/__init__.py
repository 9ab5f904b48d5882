"""What reaches past the public API of torch, each use with its reason. Look here first when a new torch breaks."""
