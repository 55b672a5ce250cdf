"""The torch-free view of a finished run or an export."""
