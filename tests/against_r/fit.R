# Fits each model of models.jsonl to each group of panels.csv, with the defaults of fixest, lm, glm and sandwich.
suppressMessages({library(fixest); library(sandwich); library(data.table); library(jsonlite)})
setFixest_notes(FALSE)
panels <- fread("panels.csv", na.strings = "")
models <- lapply(readLines("models.jsonl"), fromJSON)

has_three_effects <- function(model) grepl("firm + year + worker", model$formula, fixed = TRUE)

by_fixest <- function(model, rows) {
  formula <- as.formula(model$formula)
  weights <- if (!is.null(model$weights)) ~w
  errors <- switch(model$se, classical = "iid", cluster = reformulate(model$cluster_by), "hetero")
  # Classical errors and HC1 count the effects as lm would. HC0 has no factor.
  factors <- ssc(K.exact = model$se != "cluster" && !has_three_effects(model),
                 K.adj = model$se != "hc0" && (model$family == "gaussian" || model$se != "classical"))
  if (model$family == "gaussian") {
    feols(formula, rows, weights = weights, vcov = errors, ssc = factors, fixef.tol = 1e-11)
  } else {
    fit <- function(rows, ...) feglm(formula, rows, model$family, weights = weights, vcov = errors, ssc = factors,
                                     fixef.tol = 1e-11, glm.tol = 1e-12, glm.iter = 100, ...)
    # A second fit from the first's estimates has the weights of the maximum itself.
    first <- fit(rows)
    second <- fit(rows[obs(first)], etastart = first$linear.predictors)
    second$input_rows <- rows[obs(first)]
    second
  }
}

by_base <- function(model, rows) {
  rows$weight <- if (is.null(model$weights)) 1 else rows$w
  formula <- as.formula(model$formula)
  if (model$family == "gaussian") return(lm(formula, rows, weights = weight))
  first <- glm(formula, model$family, rows, weights = weight, control = list(epsilon = 1e-13))
  glm(formula, model$family, rows, weights = weight, start = coef(first))
}

# The df of each coefficient by the rule in docs/models.md. NA means that the coefficient has no standard error.
compute_term_df <- function(model, fit, rows, terms, nominal_df) {
  if (model$se == "classical") return(rep(nominal_df, length(terms)))
  if (inherits(fit, "fixest")) {
    rows <- (if (is.null(fit$input_rows)) rows else fit$input_rows)[obs(fit)]
    weights <- if (model$family != "gaussian") fit$irls_weights else if (is.null(model$weights)) rep(1, nrow(rows)) else rows$w
    x <- model.matrix(fit, type = if (isTRUE(fit$is_iv)) "iv.rhs2" else "rhs")[, terms, drop = FALSE]
    for (name in names(fit$iv_first_stage)) x[, paste0("fit_", name)] <- fitted(fit$iv_first_stage[[name]])
    if (!is.null(fit$slope_flag)) {
      x <- demean(x, fit$fixef_id[fit$fe.reorder], fit$slope_variables_reordered, fit$slope_flag_reordered,
                  weights = weights, tol = 1e-12, iter = 1e5)
    } else if (!is.null(fit$fixef_id)) x <- demean(x, fit$fixef_id, weights = weights, tol = 1e-12, iter = 1e5)
  } else {
    rows <- rows[as.integer(rownames(model.frame(fit)))]
    weights <- fit$weights
    x <- model.matrix(fit)[, terms, drop = FALSE]
  }
  leverages <- prop.table(weights * (x %*% solve(crossprod(x * sqrt(weights))))^2, 2)
  df <- rep(nominal_df, length(terms))
  reduce_df <- function(count, unit_count) {
    strict_count <- if (is.infinite(nominal_df)) unit_count else min(unit_count, 3)
    is_unbalanced <- count + 1e-9 < min(20, max(unit_count / 2, 0.75 * strict_count))
    ifelse(is_unbalanced, pmin(df, ifelse(count + 1e-9 < 2, NA, count - 1)), df)
  }
  dimensions <- switch(model$se, cluster = strsplit(model$cluster_by, "^", fixed = TRUE), "newey-west" = "year", list(NULL))
  for (columns in dimensions) {
    h <- if (is.null(columns)) leverages else rowsum(leverages, interaction(rows[, ..columns], drop = TRUE))
    df <- reduce_df(1 / colSums(h^2), nrow(h))
  }
  if (model$se == "newey-west") {
    bartlett_weights <- pmax(1 - as.matrix(dist(seq_len(nrow(h)))) / (model$lags + 1), 0)
    df <- reduce_df(1 / colSums(h * bartlett_weights %*% h), nrow(h) / (model$lags + 1))
  }
  unname(df)
}

fit_one <- function(model, rows) {
  for (way in unlist(strsplit(as.character(model$cluster_by), "^", fixed = TRUE))) rows <- rows[!is.na(rows[[way]])]
  is_fixest <- grepl("|", model$formula, fixed = TRUE) || model$se == "cluster"
  fit <- if (is_fixest) by_fixest(model, rows) else by_base(model, rows)
  covariance <- if (model$se == "newey-west") {
    used <- if (is_fixest) obs(fit) else as.integer(rownames(model.frame(fit)))
    vcovPL(fit, cluster = seq_along(used), order.by = rows$year[used], lag = model$lags)
  } else if (is_fixest || model$se == "classical") vcov(fit) else vcovHC(fit, toupper(model$se))
  estimate <- na.omit(coef(fit))
  df <- if (is_fixest) degrees_freedom(fit, "t") else df.residual(fit)
  is_recounted <- has_three_effects(model) && model$se != "cluster"
  if (is_recounted) {  # fixest only bounds the rank of three effects, so take lm's.
    rank <- qr(model.matrix(~ factor(firm) + factor(year) + factor(worker), rows[obs(fit)]))$rank
    exact <- nobs(fit) - rank - length(estimate)
    covariance <- covariance * df / exact
    df <- exact
  }
  if (model$se == "newey-west") df <- min(df, uniqueN(rows$year[used]) - 1)
  if (model$family != "gaussian" && model$se != "cluster") df <- Inf
  df <- compute_term_df(model, fit, rows, names(estimate), df)
  slopes <- names(estimate) != "(Intercept)"
  wald <- tryCatch(drop(estimate[slopes] %*% solve(covariance[slopes, slopes], estimate[slopes], tol = 1e-10)),
                   error = function(e) NA)
  is_linear <- model$family == "gaussian"
  has_one_stage <- grepl("| price ~", model$formula, fixed = TRUE) && model$se != "newey-west" && !is_recounted
  data.table(
    term = names(estimate),
    estimate = as.numeric(estimate),
    se = sqrt(diag(covariance)),
    df = df,
    f_statistic = if (anyNA(df[slopes])) NA else wald / sum(slopes),
    first_stage_f = if (has_one_stage) fitstat(fit, "ivwald1")[[1]]$stat else NA,
    deviance = if (is_linear) NA else deviance(fit),
    null_deviance = if (is_linear || is_fixest) NA else fit$null.deviance,
    aic = if (is_linear && !is_fixest) AIC(fit) else NA,
    bic = if (is_linear && !is_fixest) BIC(fit) else NA
  )
}

write_results <- function(models, fit_group, path) {
  results <- rbindlist(lapply(seq_along(models), function(number) {
    by_group <- lapply(split(panels, by = "g"), function(rows) suppressWarnings(fit_group(models[[number]], rows)))
    cbind(model = number - 1, rbindlist(by_group, idcol = "g"))
  }))
  for (name in names(results)[-(1:3)]) set(results, j = name, value = signif(as.numeric(results[[name]]), 11))
  fwrite(results, path)
}

if (sys.nframe() == 0) write_results(models, fit_one, "expected.csv.gz")  # not when another script sources this one
