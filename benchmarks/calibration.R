# Writes fixest's p-value for each draw of a CSV file, or NA where it gives none.
suppressMessages(library(fixest))
arguments <- as.list(commandArgs(TRUE))
names(arguments) <- c("source", "out", "formula", "family", "errors", "weights", "terms", "panel")
if (nzchar(arguments$panel)) setFixest_estimation(panel.id = strsplit(arguments$panel, ",")[[1]])
setFixest_nthreads(1); setFixest_notes(FALSE)
model <- as.formula(arguments$formula)
errors <- if (grepl("~", arguments$errors)) as.formula(arguments$errors) else arguments$errors
weights <- if (nzchar(arguments$weights)) reformulate(arguments$weights)

compute_p_value <- function(rows) {
  fit <- switch(arguments$family,
    gaussian = feols(model, rows, vcov = errors, weights = weights),
    feglm(model, rows, arguments$family, vcov = errors, weights = weights))
  p <- pvalue(fit)
  p <- p[grepl(arguments$terms, names(p))]
  if (length(p) == 1) unname(p) else wald(fit, arguments$terms, print = FALSE)$p
}
rows <- read.csv(arguments$source)
p <- vapply(split(rows, rows$draw), function(draw) {
  tryCatch(suppressMessages(suppressWarnings(compute_p_value(draw))), error = function(error) NA_real_)
}, 0)
write.csv(data.frame(p = p), arguments$out, row.names = FALSE)
