from experiments.tables import fill_pages

fill_pages()
