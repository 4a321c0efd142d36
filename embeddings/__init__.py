"""Dynamic embedding tables: `import martlet.embeddings as de`."""
