"""Model families, the Megatron model builder and the weight stream."""
