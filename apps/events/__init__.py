"""The bus. An event is a hint to look at the database, so losing one only causes a delay."""
