# Fits each model of family_models.jsonl to each group of panels.csv, with glm, glm.nb or rlm, and sandwich.
suppressMessages(library(MASS))
source("fit.R")
models <- lapply(readLines("family_models.jsonl"), fromJSON)

# Each fit is iterated further than by default, and its effect is a set of dummies.
fit_with_dummies <- function(model, formula, rows) {
  environment(formula) <- environment()
  control <- glm.control(epsilon = 1e-14, maxit = 200)
  if (!is.null(model$loss)) return(rlm(formula, rows, weights = weight, acc = 1e-13, maxit = 1000))
  if (model$family == "negative-binomial") return(glm.nb(formula, rows, weights = weight, control = control))
  family <- if (model$family == "gamma") Gamma("log") else binomial("probit")
  fit <- glm(formula, family, rows, weights = weight, control = control)
  for (restart in 1:10) fit <- glm(formula, family, rows, weights = weight, start = coef(fit))
  fit
}

# sandwich's methods for rlm ignore the weights in psi. This lm has the scores of rlm, and its Hessian.
linearize_huber <- function(fit, formula, rows) {
  used <- as.integer(rownames(model.frame(fit)))
  u <- fit$wresid / fit$s
  derivative <- pmax(psi.huber(u, deriv = 1), 1e-10)
  rows$working_y <- rows$working_weight <- NA_real_
  rows$working_y[used] <- fitted(fit) + residuals(fit) * psi.huber(u) / derivative
  rows$working_weight[used] <- rows$weight[used] * derivative
  environment(formula) <- environment()
  lm(update(formula, working_y ~ .), rows, weights = working_weight)
}

fit_family <- function(model, rows) {
  if (model$se == "cluster") rows <- rows[!is.na(firm)]
  rows$weight <- if (is.null(model$weights)) 1 else rows$w
  formula <- as.formula(sub("| year", "+ factor(year)", model$formula, fixed = TRUE))
  fit <- fit_with_dummies(model, formula, rows)
  is_huber <- !is.null(model$loss)
  working <- if (is_huber) linearize_huber(fit, formula, rows) else fit
  used <- rows[as.integer(rownames(model.frame(fit)))]
  covariance <- switch(model$se,
    classical = vcov(fit),
    cluster = vcovCL(working, used$firm, type = "HC1"),
    "newey-west" = vcovPL(working, cluster = seq_len(nrow(used)), order.by = used$year, lag = model$lags),
    vcovHC(working, toupper(model$se)))
  df <- nrow(used) - length(coef(fit))
  if (model$se == "newey-west") df <- min(df, uniqueN(used$year) - 1)
  if (model$family %in% c("binomial", "negative-binomial")) df <- Inf
  if (model$se == "cluster") df <- uniqueN(used$firm) - 1
  terms <- names(coef(fit))
  is_absorbed <- grepl("|", model$formula, fixed = TRUE) & grepl("Intercept|factor.year", terms)
  data.table(
    term = terms,
    estimate = coef(fit),
    se = sqrt(diag(covariance)),
    df = compute_term_df(model, working, rows, terms, df),
    deviance = if (is_huber) NA else deviance(fit),
    null_deviance = if (is_huber) NA else fit$null.deviance,
    theta = if (is.null(fit$theta)) NA else fit$theta,
    sigma = if (is_huber) fit$s else NA,
    n_downweighted = if (is_huber) sum(fit$w < 1) else NA
  )[!is_absorbed]
}

write_results(models, fit_family, "family_expected.csv.gz")
