//! Conversions between a format's type and the model's, where they have the same shape.
//!
//! A change to the model then fails to compile here, instead of changing a format unseen.

/// Implements `From` in both directions for two structs. Of `options` and `sets`, each item is converted.
macro_rules! same_fields {
    ($format:ty, $model:ty; $($field:ident),* $(; options: $($option:ident),*)? $(; sets: $($set:ident),*)?) => {
        same_fields!(@from $format, $model; $($field),*; $($($option),*)?; $($($set),*)?);
        same_fields!(@from $model, $format; $($field),*; $($($option),*)?; $($($set),*)?);
    };
    (@from $from:ty, $to:ty; $($field:ident),*; $($option:ident),*; $($set:ident),*) => {
        impl From<$from> for $to {
            fn from(from: $from) -> Self {
                Self {
                    $($field: from.$field.into(),)*
                    $($option: from.$option.map(Into::into),)*
                    $($set: from.$set.into_iter().map(Into::into).collect(),)*
                }
            }
        }
    };
}

/// The same for two enums. Variants after the second semicolon hold one value.
macro_rules! same_variants {
    ($format:ty, $model:ty; $($plain:ident),* $(; $($holding:ident),*)?) => {
        same_variants!(@from $format, $model; $($plain),*; $($($holding),*)?);
        same_variants!(@from $model, $format; $($plain),*; $($($holding),*)?);
    };
    (@from $from:ty, $to:ty; $($plain:ident),*; $($holding:ident),*) => {
        impl From<$from> for $to {
            fn from(from: $from) -> Self {
                type Other = $from;
                match from {
                    $(Other::$plain => Self::$plain,)*
                    $(Other::$holding(value) => Self::$holding(value.into()),)*
                }
            }
        }
    };
}
