"""What the name of a file or folder says by itself. Nothing here touches the disk."""
