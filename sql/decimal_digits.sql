-- The unscaled integer of a DECIMAL. A double holds up to 15 digits exactly; longer values are converted through text.
CASE
    WHEN abs({value:sql}::DOUBLE * 1e{scale}) < 1e15 THEN round({value:sql}::DOUBLE * 1e{scale})::BIGINT
    ELSE replace({value:sql}::VARCHAR, '.', '')::{integer_type:sql}
END
