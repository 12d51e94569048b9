-- The terms and tests of the selected fits, with each one's name replaced by its index.
SELECT fit, term_index AS term, t.* EXCLUDE (position, response, term, is_test)
FROM all_terms AS t
JOIN selected_fits USING (position)
JOIN term_indices USING (term, is_test)
ORDER BY fit, term_index
