-- No arguments. A replica refuses any script that is not flagged read-only, so an answer also
-- shows that the server is a primary.
return now()
